"""Lark grammars for the language and its directives."""

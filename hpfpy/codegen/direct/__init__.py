"""Host code once more, as C that needs no plans (see the runtime's execute/direct.py)."""

"""What compiled hpfpy modules run on."""

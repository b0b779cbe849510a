"""The web page: rendered on the server, with no script and nothing from other hosts."""

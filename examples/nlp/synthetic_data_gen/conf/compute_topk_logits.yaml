# Keys written here come after the defaults, which docs/keys.md lists, and before the command line.

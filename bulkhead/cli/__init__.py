"""The `bulkhead` command. `main.COMMANDS` lists the subcommands, one module each."""

"""A recipe: one YAML file for a whole run, with overrides from the command line. No torch is needed to read one."""

"""The CPU's code for work on whole arrays, with vectors along their axes."""

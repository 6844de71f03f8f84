"""Where the knowledge is represented: which tokens, layers, heads and MLPs."""

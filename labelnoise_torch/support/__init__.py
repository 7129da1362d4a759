"""Tools that know torch, and nothing of losses or noise. Each file stands alone."""

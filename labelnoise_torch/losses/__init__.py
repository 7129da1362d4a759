"""Loss families, and the modes that intercept calls to them."""

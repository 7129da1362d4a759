"""Small tools that know nothing of losses or noise."""

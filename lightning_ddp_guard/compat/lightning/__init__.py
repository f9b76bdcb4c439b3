"""The private names of Lightning, in both of its class trees."""

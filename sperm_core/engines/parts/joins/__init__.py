"""The default method: cut the tails at every junction, then choose all joins together."""

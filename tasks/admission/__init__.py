"""What a run may add to a store, or replace in it."""

"""Taking results out of the store. No export overwrites a file that someone has edited."""

"""Forms that one route from one head cannot describe: a coil, a second tail, a second head."""

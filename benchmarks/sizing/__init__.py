"""How costs grow with the size of a slide, a scan, a report and a store."""

"""From measurements to named defects and a slide's WHO summary."""

"""From the network's maps to one mask per sperm: which tail belongs to which head."""

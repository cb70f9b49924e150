"""How measurements and grades agree with published labels and known sizes."""

"""What the engines share for giving each head its tail: heads, traces and CON2DIS."""

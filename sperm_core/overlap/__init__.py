"""Sperm that are seen in more than one field of a slide.

Moving the stage shifts the picture and nothing else. So two heads that look alike suggest a
shift, and the fields overlap if what lies around those heads agrees as well.
"""

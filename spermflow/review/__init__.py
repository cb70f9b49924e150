"""The review app: a person checks a slide's verdicts, or reads a random sample blind."""

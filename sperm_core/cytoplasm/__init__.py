"""Finding residual cytoplasm in the image, after any engine has drawn the sperm."""

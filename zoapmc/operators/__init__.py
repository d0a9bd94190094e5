"""Linear operators: products, adjoints, composition and singular value decompositions."""

"""What the passes that make `Projection` and `Experts` nodes share.

1. `matrices` and `swiglu` read products and the activation between them from the source.
2. `rewrite` puts the new nodes in their place. `transposes` turns their weights, if need be.
3. `norms` and `residuals` move the steps on either side into those nodes.
4. `fallback` writes the stock ops that stand in for the library.
"""

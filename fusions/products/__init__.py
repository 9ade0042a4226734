"""What the passes that make `Projection` and `Experts` nodes share.

1. `matrices`, `swiglu` and `stock_moe` read products and the steps between them from the source.
2. `rewrite` puts the new nodes in their place. `layouts` rearranges their weights, if need be.
3. `norms` and `residuals` move the steps on either side into those nodes. `shapes` tells a
   residual from a term that broadcasts.
4. `fallback` writes the stock ops that stand in for the library.
"""

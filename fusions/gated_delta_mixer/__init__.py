"""Finding gated delta net layers in any form, and making each one `GatedDeltaMixer` node.

1. `region` finds a layer's borders by structure.
2. `search` decides by evaluation what lies between them, with the tools in `identify`.
3. `audit` accounts for every node, which rules out what evaluation cannot see.
4. `merge` brings the layer's input projections into one product.
"""

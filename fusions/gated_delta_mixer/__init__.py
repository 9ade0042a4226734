"""Finding gated delta net layers in any form, and making each one `GatedDeltaMixer` node.

1. `region` finds a layer's borders by structure.
2. `identify` decides by evaluation what lies between them.
3. `audit` accounts for every node, which rules out what evaluation cannot see.
4. `merge` brings the layer's input projections into one product.
"""

from ortgdn.fusions.gated_delta_mixer.fusion import GatedDeltaMixerPass, LayerReport

__all__ = ["GatedDeltaMixerPass", "LayerReport"]

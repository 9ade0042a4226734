"""The tools for deciding which layer a region computes, if any: cut-outs, probes and trials."""

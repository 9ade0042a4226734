"""The parts that families build their models from. They know no config key and no tensor name."""

"""One object for each back end. To add one, subclass `base.Device` and return it from `registry.gpu`."""

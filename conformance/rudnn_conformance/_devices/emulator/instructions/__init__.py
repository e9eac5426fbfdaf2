"""The PTX instructions that Triton emits for sm_80 and sm_90. Importing a module registers its decoders."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

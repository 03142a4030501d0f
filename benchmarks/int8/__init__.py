"""How far precision="int8" moves the results of models with real weights."""

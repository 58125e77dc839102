"""What the rules share. Each analysis answers on demand, so a rule pays only for its suspects."""

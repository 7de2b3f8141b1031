"""Steps, states, metrics and collectives: what every other part is written in."""

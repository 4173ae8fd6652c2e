"""Programs that list what the code does: the tables of the docs, and the operators that a card is sent."""

"""How tokens are chosen, and what a drafter of your own needs."""

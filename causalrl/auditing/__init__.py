"""From figures and checks to a verdict, and its explanations."""

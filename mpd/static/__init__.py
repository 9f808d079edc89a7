"""The static student: a score for each token and common bigram, summed over the text. It has no layers."""

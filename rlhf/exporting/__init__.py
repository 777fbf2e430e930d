"""Writing a trained model so that plain transformers serves it, and checking that it does."""

"""The admission webhook, which gates labelled pods."""

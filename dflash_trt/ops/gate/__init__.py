"""An activation of one tensor, times another."""

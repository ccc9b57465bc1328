"""Loading a pretrained model so that each rank reads only its own experts."""

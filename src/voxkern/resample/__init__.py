"""Linear upsampling and average pooling of channels-last volumes."""

# For images, the codec that suits the selected method. For other data, none.
name: auto

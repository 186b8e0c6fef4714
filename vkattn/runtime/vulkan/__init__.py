"""The direct Vulkan back end. Importing one of its modules loads the Vulkan loader."""

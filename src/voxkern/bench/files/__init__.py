"""Result files and case files, ours and ggml's."""

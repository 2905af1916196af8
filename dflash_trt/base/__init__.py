"""What every other part uses: errors, options, validation, progress and files."""

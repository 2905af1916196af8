"""Running a model by its name: its bundle in the cache, and limits that suit the device."""

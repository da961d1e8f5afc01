"""Results for a GIS: labelled rasters, and regions as polygons."""

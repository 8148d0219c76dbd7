"""The four checks behind `autodeploy check` and `autodeploy.testing`."""

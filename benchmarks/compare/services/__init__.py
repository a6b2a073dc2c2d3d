"""One FastAPI app for each framework, in the streaming form that its documentation gives.

Each module has `build(tools, **settings)`, which returns the app. `service_load.py` has the
client's side of each.
"""

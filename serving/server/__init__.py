"""The HTTP server behind `mpd serve`. `running` starts it, and a request then takes this path:

1. `connection` parses it from the socket, with limits on the headers' size and on the time to arrive.
2. `middleware` checks the API key, reads the body, and calls the route. `app` has the list of routes.
3. `json_routes` or `kserve_routes` validates it, and gets its model from the `registry`.
4. `admission` answers 429 if the request would wait too long behind others.
5. `models.ServedClassifier` takes the texts through the model's stages. Only a cascade has several.
6. Each `stage` tokenises the texts, has the `batcher` encode them with other requests' texts, and runs the
   head. Steps that are too slow for the event loop run on the threads of `workers`.
7. The route writes the response, and `middleware` logs the request and counts it in `metrics`.

An encoder that is served without a head has the `encoder_routes` too.
"""

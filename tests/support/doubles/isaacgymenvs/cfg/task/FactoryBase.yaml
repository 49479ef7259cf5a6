episodeLength: 4

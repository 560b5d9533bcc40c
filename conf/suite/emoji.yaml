# One emoji style to another. `methods` chooses among the runs.
name: emoji
seeds: [12]
shared:
  method: patch_map
  codec: none
  data: {source: emoji_twemoji_64.npz, target: emoji_openmoji_64.npz, aligned: true}
  extractor: facebook/dinov2-small
runs:
  twemoji: {settings: {zoom: 1}}
  twemoji_zoomed: {settings: {zoom: match}}
  noto:
    settings: {zoom: 1}
    data: {source: emoji_noto_64.npz, target: emoji_openmoji_64.npz, aligned: true}
